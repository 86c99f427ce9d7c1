"""The answers to the operator's questions. They only read the index."""
