# Overlay: SARS-CoV-2 and COVID-CT together.
data:
  name: merged
  sets:
    sars_cov_2: {}
    covid_ct: {}
