# Half the bytes, with a relative error below 1e-3.
dtype: fp16
