"""From a Python call to native code: arguments, specialisation, dispatch and the disk cache."""
