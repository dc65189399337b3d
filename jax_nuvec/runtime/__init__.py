"""Everything that touches the machine: devices, NVRTC and its cache, and the custom call."""
