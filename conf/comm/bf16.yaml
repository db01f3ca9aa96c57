# Half the bytes, with a relative error below 8e-3. The cheapest to encode.
dtype: bf16
