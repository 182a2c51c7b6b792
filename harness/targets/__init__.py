"""From "1.10.2", a wheel, a folder or a git ref to an installed, cached release."""
