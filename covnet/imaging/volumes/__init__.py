"""NIfTI, MetaImage and NRRD volumes. No text from a header leaves this package."""
