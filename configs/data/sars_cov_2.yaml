# Overlay: the SARS-CoV-2 CT-scan dataset.
data:
  name: sars_cov_2
