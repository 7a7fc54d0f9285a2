"""Who is who: from ids, folders, copies and likeness."""

from covnet.data.patients.inferring import infer_patients
from covnet.data.patients.likeness import SIGNATURE_BYTES, signature

__all__ = ["SIGNATURE_BYTES", "infer_patients", "signature"]
