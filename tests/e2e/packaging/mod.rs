//! What is installed, and how it meets the host's tools. `make test-service` runs it under a real systemd.

mod manual;
mod package;
mod readiness;
