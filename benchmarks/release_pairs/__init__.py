"""False alarms of recorded calls, over consecutive releases of real packages."""
