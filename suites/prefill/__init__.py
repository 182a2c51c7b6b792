"""Chunked prefill with images. A prompt is a string: a letter is text, `#` a placeholder, `.` padding."""
