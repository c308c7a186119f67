"""What the export, the probe and the bundle of an output head all read."""
