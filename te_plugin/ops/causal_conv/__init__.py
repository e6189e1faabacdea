"""The short convolution along the tokens, for each channel alone."""
