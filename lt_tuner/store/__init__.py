"""Records of tuned problems, and the files that hold them."""
