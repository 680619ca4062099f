"""Fills the templates. They escape every value, and a page may run no script and fetch nothing."""

import base64
import functools
import hashlib
import time
from importlib import resources

import jinja2
from markupsafe import Markup

from trimfleet.core.forecast import remaining
from trimfleet.core.ranges import format_sizes
from trimfleet.core.text.units import counted, format_seconds, format_share
from trimfleet.core.wording import advice
from trimfleet.core.wording.ranges import MEAN, ranges_in_words
from trimfleet.scheduler.pages import figures

_FILTERS = ("number", "seconds", "joules", "money", "micros", "millis", "moment", "words")
_STYLE = (resources.files(__package__) / "templates/style.css").read_text("utf-8")
_DIGEST = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_DIGEST}'; img-src data:; base-uri 'none'; "
    "form-action 'none'"
)


@functools.cache
def _templates() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    made.filters.update({name: getattr(figures, name) for name in _FILTERS})
    made.filters["counted"] = counted
    made.filters.update(remaining=remaining, roughly=format_seconds, quoted=repr)
    worded = (advice.setting_in_words, advice.shares_in_words, advice.control_in_words)
    of_ranges = (ranges_in_words, format_sizes, advice.sizes_in_words, format_share)
    made.filters.update({each.__name__: each for each in (*worded, *of_ranges)})
    made.globals["mean"] = MEAN
    made.globals.update(style=Markup(_STYLE), policy=Markup(POLICY), absent=figures.ABSENT)
    return made


def render(name: str, *, refresh_s: int | None = None, **values: object) -> bytes:
    template = _templates().get_template(f"{name}.html.jinja")
    return template.render(values, now=time.time(), refresh_s=refresh_s).encode(errors="replace")
