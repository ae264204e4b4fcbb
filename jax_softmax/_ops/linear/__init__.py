"""A function of each token's logits, `hidden @ kernel + bias`, that holds one chunk of them."""
