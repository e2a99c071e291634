"""A key-value memory over hidden states, sealed to the weights that compute them."""
