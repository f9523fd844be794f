"""Write the order-support sets beside this file: python datasets/write_order_assist.py"""

from pathlib import Path

from eval_pipeline.demo.cases import format_json_lines, generate_cases

if __name__ == "__main__":
    for name, cases in zip(("frozen", "large"), generate_cases(), strict=True):
        path = Path(__file__).with_name(f"order_assist_{name}.jsonl")
        path.write_text(format_json_lines(cases), encoding="utf-8", newline="\n")
        print(f"{path}: {len(cases):,} cases")
