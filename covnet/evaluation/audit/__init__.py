"""What in a dataset could bias results: copies, conflicts, shared patients and shortcuts."""

from covnet.evaluation.audit.findings import Audit, Finding, audit_cohort

__all__ = ["Audit", "Finding", "audit_cohort"]
