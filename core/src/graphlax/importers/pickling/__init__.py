"""The serialization format of a pickled `Function`. Later releases must be able to read it."""
