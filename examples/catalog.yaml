version: 1

tools:
  - upstream: handbook
    name: search
    description: Finds the entries of the staff handbook that contain some text.
    inputSchema:
      type: object
      properties:
        query:
          type: string
          description: The text to look for, such as "refund".
      required:
        - query
    annotations:
      readOnlyHint: true

  - upstream: shop
    name: cancel_order
    description: Cancels an order, and refunds all of it.
    inputSchema:
      type: object
      properties:
        id:
          type: string
          description: The order's id, such as "A-1001".
      required:
        - id
    annotations:
      readOnlyHint: false

  - upstream: shop
    name: get_order
    description: Shows one order.
    inputSchema:
      type: object
      properties:
        id:
          type: string
          description: The order's id, such as "A-1001".
      required:
        - id
    annotations:
      readOnlyHint: true

  - upstream: shop
    name: list_orders
    description: Lists the orders.
    inputSchema:
      type: object
      properties: {}
    annotations:
      readOnlyHint: true

  - upstream: shop
    name: refund_order
    description: Refunds part or all of an order.
    inputSchema:
      type: object
      properties:
        id:
          type: string
          description: The order's id, such as "A-1001".
        amount:
          type: number
          description: How much to give back.
      required:
        - id
        - amount
    annotations:
      readOnlyHint: false
