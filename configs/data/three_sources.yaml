# Overlay: COVID-19 or not, from SARS-CoV-2, COVID-CT and CC-CCII. Add --data.group=source to test
# on each source in turn.
data:
  name: merged
  sets:
    sars_cov_2: {}
    covid_ct: {}
    cc_ccii:
      labels: {covid: covid, normal: non-covid, pneumonia: null}
