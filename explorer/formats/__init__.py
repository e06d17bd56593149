"""Number formats as frozen data: floats, quantised formats, their presets and their packing."""
