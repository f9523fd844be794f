"""The Jinja environment of all HTML output, and the rendering of self-contained files."""

import re
from base64 import b64encode
from datetime import datetime
from functools import cache
from hashlib import sha256
from html import escape
from pathlib import Path
from typing import Any

import jinja2
import orjson

from eval_pipeline import urls
from eval_pipeline.conversions import as_text
from eval_pipeline.formatting import (
    format_count,
    format_usd,
    strip_control_characters,
    to_single_line,
)
from eval_pipeline.reporting.cases import KINDS
from eval_pipeline.reporting.diff import diff_words
from eval_pipeline.reporting.html import charts
from eval_pipeline.reporting.summary_fields import (
    TONES,
    describe_verdict,
    describe_version,
    format_duration,
    format_interval,
    format_points,
)

STATIC_DIRECTORY = Path(__file__).parent / "static"
_COMMAND = re.compile(r"`(evals [a-z -]+)`")
_REPORT_COMMAND = re.compile(r"Read the cases: evals report (run-[0-9a-f]+)")
# The default tone of a badge, by its status: an outcome, a change, a decision or a run's status.
_STATUS_TONES = {
    **TONES,
    **dict.fromkeys(("pass", "fixed"), "good"),
    **dict.fromkeys(("fail", "error", "block", "broke", "guard", "failing"), "bad"),
    **dict.fromkeys(("unmeasured", "no_score", "incomplete", "abandoned", "void"), "warn"),
    **dict.fromkeys(("running", "waiting", "changed"), "info"),
}


def create_environment(*packages: str) -> jinja2.Environment:
    """Return an autoescaping environment for the shared templates and those of `packages`."""
    loaders = [jinja2.PackageLoader(package) for package in (*packages, __package__)]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {
        "urls": urls,
        "KINDS": KINDS,
        "diff_words": diff_words,
        "STATUS_TONES": _STATUS_TONES,
        "is_offline": False,
    }
    environment.filters |= {
        "chart_spec": charts.build_chart_spec,
        "chart_svg": charts.render_chart_svg,
        "count": format_count,
        "duration": format_duration,
        "gate_line": _format_gate_line,
        "interval": format_interval,
        "number": "{:,}".format,
        "points": format_points,
        "pretty": _format_value,
        "single_line": to_single_line,
        "text": as_text,
        "timestamp": _format_timestamp,
        "usd": format_usd,
        "verdict": describe_verdict,
        "version": describe_version,
    }
    return environment


def render_offline_file(template_name: str, **context: Any) -> str:
    """Return the shared template `template_name` as one file that makes no request."""
    script = (STATIC_DIRECTORY / "offline.js").read_text(encoding="utf-8")
    text = (
        _get_offline_environment()
        .get_template(template_name)
        .render(
            style=(STATIC_DIRECTORY / "style.css").read_text(encoding="utf-8"),
            script=script,
            script_hash=b64encode(sha256(script.encode()).digest()).decode(),
            **context,
        )
    )
    return strip_control_characters(text)


@cache
def _get_offline_environment() -> jinja2.Environment:
    environment = create_environment()
    environment.globals["is_offline"] = True
    return environment


def _format_value(value: Any) -> str:
    """Return a string as it is, and any other JSON `value` indented."""
    if isinstance(value, str):
        return value
    return orjson.dumps(value, default=str, option=orjson.OPT_INDENT_2).decode()


@jinja2.pass_environment
def _format_gate_line(environment: jinja2.Environment, line: str) -> str:
    """Return the gate's `line` as escaped HTML, with code tags and, in the app, run links."""
    html = _COMMAND.sub(r"<code>\1</code>", escape(line))
    if not environment.globals["is_offline"]:
        html = _REPORT_COMMAND.sub(
            lambda match: f'<a href="{urls.build_run_url(match[1])}">Read the cases</a>', html
        )
    return html


def _format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M} UTC"
