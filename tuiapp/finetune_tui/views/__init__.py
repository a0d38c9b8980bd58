"""These functions build the Rich renderables that the wizard and the commands both show."""
