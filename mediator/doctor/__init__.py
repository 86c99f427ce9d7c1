"""The checks of `mediator doctor`."""
