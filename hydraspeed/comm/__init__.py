"""Wire codecs, and the averaging of dense and sparse gradients over ranks."""
