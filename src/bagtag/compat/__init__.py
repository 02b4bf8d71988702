"""The only code that touches private names of OpenTelemetry and CPython."""
