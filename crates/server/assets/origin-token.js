// Adds a random token to every posted form. The gateway binds the session to it at sign-in.
//
// The browser sends the session cookie to every port of this host. Local storage belongs to one
// origin, which includes the port, so a program on another port cannot obtain this token.

document.addEventListener("formdata", (event) => {
  if (event.target instanceof HTMLFormElement && event.target.getAttribute("method") === "post") {
    const storageKey = "mcpizer-origin-token";
    const token = localStorage.getItem(storageKey) ?? crypto.randomUUID();
    localStorage.setItem(storageKey, token);
    /** @type {FormDataEvent} */ (event).formData.set("origin_token", token);
  }
});
