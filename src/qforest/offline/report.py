"""The report of `fit`, as text and as HTML. Matplotlib is imported only when one of them is rendered."""

import functools
from typing import TYPE_CHECKING

from qforest._core.files import PathLike
from qforest.offline.result import FitResult

if TYPE_CHECKING:
    from qforest.reporting.page import Section


class FitReport(FitResult):
    """The off-policy evaluation of a fitted policy. Print it, or `save` it as a page.

    Attributes
    ----------
    gain
        `(estimate, low, high)`: the mean return over the behavior policy's, with its 90% interval. They
        are NaN if the log has too little overlap to evaluate any policy.
    estimate
        The same with the value, the overlap and the effective sample size, as `evaluate_policy_offline` returns them.
    selected
        The kind of the policy: "constant", "linear", "forest" or "behavior cloning".
    imitates
        Whether the log showed no gain, so that the policy is a behavior clone.
    departures
        The weighted fraction of the logged decisions in which the policy takes another action.
    """

    @functools.cached_property
    def sections(self) -> list[Section]:
        from qforest.offline.report_sections import build_sections

        return build_sections(self)

    def save(self, path: PathLike) -> None:
        """Write the report as one self-contained HTML file.

        Parameters
        ----------
        path
            The file to write.
        """
        from qforest.offline.report_sections import save_report_page

        save_report_page(path, self, self.sections)

    def __repr__(self) -> str:
        from qforest.reporting.page import format_sections

        return f"{self.headline}\n\n{format_sections(self.sections)}"

    def _repr_html_(self) -> str:
        from qforest.reporting.page import Section, format_notebook_html

        return format_notebook_html([Section("", [self.headline]), *self.sections])
