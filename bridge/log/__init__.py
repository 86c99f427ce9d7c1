"""What happened to the mail: its record, the journal and the delivery log."""
