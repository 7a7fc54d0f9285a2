# Overlay: COVID-CT, with its official split by patient.
data:
  name: covid_ct
