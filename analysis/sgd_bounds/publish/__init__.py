"""From tables to pages: chapter parameters, figures, and the papermill and Sphinx glue."""

from sgd_bounds.publish.chapter import Chapter, number, span
from sgd_bounds.publish.theme import COLOURS, LABELS, PALETTE, legend, panels

__all__ = ["COLOURS", "LABELS", "PALETTE", "Chapter", "legend", "number", "panels", "span"]
