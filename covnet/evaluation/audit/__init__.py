"""What in a dataset could flatter a model: copies, conflicts, shared patients and shortcuts."""

from covnet.evaluation.audit.findings import Audit, Finding, audit_data

__all__ = ["Audit", "Finding", "audit_data"]
