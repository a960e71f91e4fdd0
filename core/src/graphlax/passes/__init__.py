"""The pass manager, the interfaces of passes and targets, and the core's own passes."""
