"""A report as Markdown, for a job summary, a pull request or Dagster's UI."""

import html
import re
from collections.abc import Iterable, Sequence

from eval_pipeline.formatting import excerpt_change, strip_control_characters, to_single_line
from eval_pipeline.reporting.cases import KINDS, StoredDraw, format_question, load_examples
from eval_pipeline.reporting.report import Report, build_segment_table
from eval_pipeline.store.database import Store
from eval_pipeline.urls import build_comparison_url

_MAX_SEGMENTS, _MAX_CASES, _MAX_LISTED_CASES = 50, 5, 50
# An underscore inside a word is not emphasis.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
# GitHub finds links, mentions and references after escapes are read. A word joiner breaks them.
_AUTOLINK = re.compile(r"(@(?=\w)|#(?=\d)|\bGH(?=-\d)|:(?=//)|\bwww(?=\.))", re.IGNORECASE)


def escape_markdown(text: str) -> str:
    """Return `text` as one line that Markdown renders literally, also in a table cell."""
    unlinked = _AUTOLINK.sub("\\1\u2060", strip_control_characters(to_single_line(text, 400)))
    return _MARKUP.sub(r"\\\g<0>", html.escape(unlinked, quote=False))


def render_markdown(store: Store, report: Report) -> str:
    """Return the summary of `report`, followed by its flipped cases and its metrics' tables."""
    flipped = render_flipped_cases(store, report)
    parts = [render_summary(report), *(["### Cases to read\n", flipped] if flipped else ())]
    for title, table in report.tables.items():
        parts += [f"### {title}\n", _render_table(table.header, (cells for cells, _ in table.rows))]
        parts += [f"{table.footer}\n"] * bool(table.footer)
    return "\n".join(parts)


def render_comment(store: Store, report: Report, base_url: str | None) -> str:
    """Return `render_markdown` of `report`, with the ids of more broken cases than it shows.

    With the web app's `base_url`, it links to the comparison's cases.
    """
    broke = report.compared.result.overall.broke if report.compared else ()
    text = render_markdown(store, report)
    if base_url and report.compared:
        run_ids = report.compared.base.run.id, report.head.run.id
        path = build_comparison_url(*run_ids, change="broke" if broke else None)
        text += f"\n[Read the cases](<{base_url}{path}>)\n"
    if len(broke) <= _MAX_CASES:
        return text
    case_ids = [escape_markdown(case_id) for case_id in broke[:_MAX_LISTED_CASES]]
    omitted_count = len(broke) - len(case_ids)
    suffix = f" and {omitted_count:,} more" * bool(omitted_count)
    return f"{text}\n**Broke:** {', '.join(case_ids)}{suffix}\n"


def render_error_comment(suite_name: str, error: str) -> str:
    """Return the comment that replaces an earlier verdict when `error` prevented a new one."""
    return (
        f"## {escape_markdown(suite_name)}: could not compare\n\nCause: {escape_markdown(error)}\n"
    )


def render_summary(report: Report) -> str:
    """Return the title, fields and segment table of `report`."""
    lines = [f"## {escape_markdown(report.title)}", ""]
    label = ""
    for field in report.fields:
        label = field.label or label
        text = escape_markdown(field.text)
        lines.append(f"- **{label}:** {f'**{text}**' if field.tone == 'bad' else text}")
    lines += [f"- **Diffs:** {escape_markdown(report.diffs_location)}", ""]
    if table := build_segment_table(report, _MAX_SEGMENTS):
        lines.append(_render_table(table.header, (cells for cells, _ in table.rows)))
        lines += [table.footer, ""] * bool(table.footer)
    return "\n".join(lines)


def render_flipped_cases(store: Store, report: Report) -> str | None:
    """Return a table of up to five flipped cases of `report`, or None if there are none.

    Broken cases come first, starting with those in regressed segments; then fixed ones.
    """
    if not report.compared:
        return None
    result = report.compared.result
    regressed_case_ids = [
        case for name in result.regressed_segments for case in result.segments[name].broke
    ]
    kind_by_case = dict.fromkeys((*regressed_case_ids, *result.overall.broke), "broke")
    kind_by_case |= dict.fromkeys(result.overall.fixed, "fixed")
    rows = [
        [
            example.after.verdict.case_id,
            KINDS[example.kind].lower(),
            to_single_line(format_question(example.after.case), 200),
            *excerpt_change(
                _format_answer(example.before) if example.before else "",
                _format_answer(example.after),
            ),
            "; ".join(example.after.reasons),
        ]
        for example in load_examples(store, report, dict(list(kind_by_case.items())[:_MAX_CASES]))
    ]
    return (
        _render_table(["Case", "Change", "Input", "Before", "After", "Why"], rows) if rows else None
    )


def _format_answer(draw: StoredDraw) -> str:
    return draw.answer.output if draw.answer else f"({draw.missing_answer_reason})"


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        [escape_markdown(cell) for cell in header],
        ["---"] * len(header),
        *([escape_markdown(cell) for cell in row] for row in rows),
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
