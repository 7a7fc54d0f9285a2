"""DICOM series. No text from a header leaves this package, except through `Source.tag`."""
