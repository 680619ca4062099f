"""Changes a device's clocks for one measurement, and sees that they are changed back."""
