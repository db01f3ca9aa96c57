# fp32 for fp32 training, and otherwise the compute type.
dtype: auto
