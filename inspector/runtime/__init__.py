"""What any command needs, whatever it is about: processes, temporary files, ports, progress and wording."""
