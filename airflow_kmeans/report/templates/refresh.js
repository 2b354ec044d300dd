"use strict";
// Reload only when the run's state changes, since a reload resets the reader's zoom, search and open sections.
{
  const { url, digest } = document.currentScript.dataset;
  const POLL_INTERVAL_MS = 5000;
  const pollRunState = async () => {
    try {
      const response = await fetch(url);
      if (response.ok && (await response.text()) !== digest) return location.reload();
    } catch {
      // The server is unreachable. The next poll retries.
    }
    setTimeout(pollRunState, POLL_INTERVAL_MS);
  };
  setTimeout(pollRunState, POLL_INTERVAL_MS);
}
