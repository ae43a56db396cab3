"""Reports as text, HTML, JUnit XML and Prometheus metrics."""
