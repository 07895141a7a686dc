"""Make and remap, and the device functions that write the metadata."""
