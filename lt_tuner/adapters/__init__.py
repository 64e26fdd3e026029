"""The private names of other libraries, each behind one adapter."""
