# About a quarter of the bytes, with a relative error below 2e-2.
dtype: int8
