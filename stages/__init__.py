"""The stages. Each is one typed function, which is also its command: `advtools eot-attack` is `eot_attack(...)`."""

from .attack import attack
from .attention import attention
from .audit import audit
from .eot_attack import eot_attack
from .evaluate import evaluate
from .export import export
from .extract_features import extract_features
from .inspect import inspect
from .merge import merge
from .parse_clothes import parse_clothes
from .sample import sample
from .select_style import select_style
from .universal import universal

__all__ = [  # noqa: RUF022 - the order of --help
    "audit",
    "extract_features",
    "attention",
    "attack",
    "universal",
    "parse_clothes",
    "select_style",
    "eot_attack",
    "evaluate",
    "export",
    "inspect",
    "merge",
    "sample",
]
