/** From now on the browser lets the page and its workers contact only its own host and these.
 * @param {string[]} urls */
export function keepToHostsOf(urls) {
  const origins = urls.map((url) => new URL(url, location.href).origin);
  const hosts = origins.filter((origin) => /^https?:\/\/[\w.:[\]-]+$/.test(origin));
  const policy = Object.assign(document.createElement("meta"), {
    httpEquiv: "Content-Security-Policy",
    content: `connect-src 'self' data: blob: ${hosts.join(" ")}`,
  });
  // It holds even once it has left the document, which a saved page is a copy of.
  document.head.appendChild(policy).remove();
}
