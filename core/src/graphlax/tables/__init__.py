"""The contents of lookup table resources, which importers create and the `lookup` family uses."""
