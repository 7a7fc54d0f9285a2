"""Why a model answered as it did: where each branch looked, and how much it counted."""

from covnet.evaluation.saliency.drawing import draw
from covnet.evaluation.saliency.explanation import Explanation, explain

__all__ = ["Explanation", "draw", "explain"]
