"""The reader and writer for blob dumps of OpenVINO's CPU plugin."""
