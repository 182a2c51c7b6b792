# split_words NAME TEXT sets the array `words`, as a shell would split TEXT. Nothing in it is expanded or run.
split_words() {
  local quoted
  quoted=$(python -I -c '
import shlex, sys
name, text = sys.argv[1:]
try:
    print(shlex.join(shlex.split(text.replace("\r", "").replace("\\\n", " "))))
except ValueError as error:
    sys.exit(f"The input `{name}` cannot be split into words: {error}.")
' "$1" "$2") || return 2
  eval "words=($quoted)"
}
