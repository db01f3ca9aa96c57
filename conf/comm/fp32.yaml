# Nothing is rounded.
dtype: fp32
