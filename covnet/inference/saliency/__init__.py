"""Why a model answered as it did: where each branch looked, and how much it counted."""

from covnet.inference.saliency.explanation import Explanation, explain

__all__ = ["Explanation", "explain"]
