"""Files and hub datasets -> rows -> conversations."""
