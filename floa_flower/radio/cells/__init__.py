"""Several stations that each sum the signals of their cell: their layout, and the uplink."""
